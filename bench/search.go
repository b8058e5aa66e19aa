package bench

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	finalists   = 4
	finalRounds = 10
	duelRounds  = 40

	// Speeds are compared as logarithms, so these are shares.
	leastTie    = 0.01 // closer settings tie however quiet the disk is
	mostTie     = 0.03 // and no noise excuses giving up more
	clearlyPoor = 0.10

	driftWindow = 4    // trials on each side that tell how the disk was doing
	memoryPrice = 0.05 // doubling the bytes in flight costs as much as this share of CPU
)

// A trial is one measurement of one setting.
type trial struct {
	setting     int
	read, write sample
}

// score is ds_nvme_tune's measure.
func (t trial) score() float64 { return t.read.bytesPerSecond() + t.write.bytesPerSecond() }

func (t trial) cpuPerGiB() float64 {
	return sample{cpu: t.read.cpu + t.write.cpu, bytes: t.read.bytes + t.write.bytes}.cpuPerGiB()
}

// A search finds the best of some settings, which it knows by their index. It does no I/O of its own.
type search struct {
	settings []Setting
	measure  func(setting int) (trial, error)
	elapsed  func() time.Duration
	random   *rand.Rand

	trials []trial // in the order of time
}

// A stage measures so many settings so often.
type stage struct{ settings, rounds int }

// halvingStages spends about as much on each stage, and so ever more on each setting that is left.
func halvingStages(n int) []stage {
	stages := []stage{{n, 1}}
	for n = (n + 1) / 2; n > finalists; n = (n + 1) / 2 {
		stages = append(stages, stage{n, min(2*len(stages), finalRounds)})
	}
	return append(stages, stage{min(stages[0].settings, finalists), finalRounds})
}

func countTrials(stages []stage) (n int) {
	for _, s := range stages {
		n += s.settings * s.rounds
	}
	return n
}

// run goes through the stages and returns the settings that are left. With a time
// limit, each stage has an equal share of what remains, but at least one round.
func (s *search) run(stages []stage, limit time.Duration) ([]int, error) {
	field := make([]int, len(s.settings))
	for i := range field {
		field[i] = i
	}
	for i, stage := range stages {
		if i > 0 {
			field = s.rate().cull(field, stage.settings)
		}
		s.random.Shuffle(len(field), func(a, b int) { field[a], field[b] = field[b], field[a] })
		end := s.elapsed() + (limit-s.elapsed())/time.Duration(len(stages)-i)
		for range stage.rounds {
			began := s.elapsed()
			if err := s.round(field); err != nil {
				return nil, err
			}
			if now := s.elapsed(); limit > 0 && now+(now-began) > end {
				break
			}
		}
	}
	return field, nil
}

// round measures each setting of the field once, and turns the field around for the next.
func (s *search) round(field []int) error {
	for _, setting := range field {
		t, err := s.measure(setting)
		if err != nil {
			return err
		}
		t.setting = setting
		s.trials = append(s.trials, t)
	}
	slices.Reverse(field)
	return nil
}

// duel returns a's score over b's in each of some fresh rounds.
func (s *search) duel(a, b, rounds int) (ratios []float64, err error) {
	field := []int{a, b}
	for range rounds {
		if err := s.round(field); err != nil {
			return nil, err
		}
		ours, theirs := s.trials[len(s.trials)-2], s.trials[len(s.trials)-1]
		if ours.setting != a {
			ours, theirs = theirs, ours
		}
		ratios = append(ratios, quotient(ours.score(), theirs.score()))
	}
	return ratios, nil
}

// Ratings are what the trials so far say about each setting.
type ratings struct {
	speed  []float64 // the logarithm of the score, without the disk's drift
	cost   []float64 // the logarithm of CPU per GiB, plus the price of memory
	trials []float64
	noise  float64 // the standard deviation of one trial
}

// rate needs a trial of every setting.
func (s *search) rate() ratings {
	r := ratings{trials: make([]float64, len(s.settings))}
	for _, t := range s.trials {
		r.trials[t.setting]++
	}
	r.speed, r.noise = s.fit(trial.score)
	r.cost, _ = s.fit(trial.cpuPerGiB)
	for i, setting := range s.settings {
		r.cost[i] += memoryPrice * math.Log2(setting.inFlight())
	}
	return r
}

// fit explains the logarithm of a figure as a level for each setting, a drift over time, and noise.
// A disk can swing by more than the settings differ, but the shuffled order keeps the two apart.
func (s *search) fit(figure func(trial) float64) (level []float64, noise float64) {
	n := len(s.trials)
	logs, drift, rest := make([]float64, n), make([]float64, n), make([]float64, n)
	for i, t := range s.trials {
		logs[i] = math.Log(max(figure(t), math.SmallestNonzeroFloat64))
	}
	var expected []float64
	var samples [][]float64
	for range 3 {
		samples = make([][]float64, len(s.settings))
		for i, t := range s.trials {
			samples[t.setting] = append(samples[t.setting], logs[i]-drift[i])
		}
		level = make([]float64, len(samples))
		for i := range samples {
			level[i] = trimmedMean(samples[i])
		}
		// One trial says little. What settings of the same kind reached counts as one more,
		// within a bound: block size and depth, for one, make up for each other rather than add up.
		expected = s.expect(level)
		for i := range level {
			own := float64(len(samples[i]))
			level[i] += min(max(expected[i]-level[i], -clearlyPoor), clearlyPoor) / (own + 1)
		}
		for i, t := range s.trials {
			rest[i] = logs[i] - level[t.setting]
		}
		for i := range drift {
			if around := slices.Concat(rest[max(i-driftWindow, 0):i], rest[i+1:min(i+1+driftWindow, n)]); len(around) > 0 {
				drift[i] = median(around)
			}
		}
	}
	for i, t := range s.trials {
		centre := level[t.setting]
		if len(samples[t.setting]) == 1 {
			centre = expected[t.setting] // a lone trial is always close to its own level
		}
		rest[i] = math.Abs(logs[i] - drift[i] - centre)
	}
	const deviationsPerMedian = 1.48 // of a normal distribution
	return level, deviationsPerMedian * median(rest)
}

// expect predicts each setting's level as the sum of the mean effects of its five values.
func (s *search) expect(level []float64) []float64 {
	kinds := func(s Setting) [5]Setting {
		return [...]Setting{
			{BlockSize: s.BlockSize}, {QueueDepth: s.QueueDepth}, {Parallelism: s.Parallelism},
			{SingleSubmit: s.SingleSubmit}, {OverlapEvents: s.OverlapEvents},
		}
	}
	overall := mean(level)
	expected := slices.Repeat([]float64{overall}, len(level))
	for k := range 5 {
		// Each effect is taken from what the earlier ones leave, in case the settings are no cross product.
		alike := map[Setting][]float64{}
		for i, setting := range s.settings {
			kind := kinds(setting)[k]
			alike[kind] = append(alike[kind], level[i]-expected[i])
		}
		for i, setting := range s.settings {
			expected[i] += mean(alike[kinds(setting)[k]])
		}
	}
	return expected
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}

// trimmedMean leaves out the highest and the lowest quarter, such as trials that met a stall.
func trimmedMean(values []float64) float64 {
	cut := (len(values) + 1) / 4
	return mean(slices.Sorted(slices.Values(values))[cut : len(values)-cut])
}

func (r ratings) fastest(field []int) int {
	return slices.MaxFunc(field, func(a, b int) int { return cmp.Compare(r.speed[a], r.speed[b]) })
}

func (r ratings) cheapest(field []int) int {
	return slices.MinFunc(field, func(a, b int) int { return cmp.Compare(r.cost[a], r.cost[b]) })
}

// within returns the settings that trail the leader by at most so many standard errors, held between least and most.
func (r ratings) within(field []int, leader int, standardErrors, least, most float64) []int {
	return slices.DeleteFunc(slices.Clone(field), func(i int) bool {
		margin := standardErrors * r.noise * math.Sqrt(1/r.trials[leader]+1/r.trials[i])
		return r.speed[leader]-r.speed[i] > min(max(margin, least), most)
	})
}

// cull keeps at most n settings: the fastest, and the cheapest one that may yet tie with them.
func (r ratings) cull(field []int, n int) []int {
	slices.SortFunc(field, func(a, b int) int { return cmp.Compare(r.speed[b], r.speed[a]) })
	// The yardstick is not the very first, so that one lucky trial cannot clear the field.
	field = r.within(field, field[min(finalists, len(field))-1], 3, clearlyPoor, math.Inf(1))
	if len(field) <= n {
		return field
	}
	if thrifty := r.cheapest(r.within(field, field[0], 2, leastTie, math.Inf(1))); !slices.Contains(field[:n], thrifty) {
		field[n-1] = thrifty
	}
	return field[:n]
}

// ties returns the settings that cannot be told from the fastest.
func (r ratings) ties(field []int) []int {
	return r.within(field, r.fastest(field), 2, leastTie, mostTie)
}
