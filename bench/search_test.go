package bench

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// A modelDisk answers trials without I/O. Its speed wanders by up to 2x, each trial is off by noise, and some stall.
type modelDisk struct {
	speed, cpu func(Setting) float64 // GiB/s in each direction, and seconds per GiB
	noise      float64
	steady     bool

	now  time.Duration
	mood float64
}

func (d *modelDisk) search(t *testing.T, seed uint64) *search {
	settings, err := parseSweep([]byte(defaultSweep))
	if err != nil {
		t.Fatal(err)
	}
	random := rand.New(rand.NewPCG(seed, 1))
	s := &search{settings: settings, random: random, elapsed: func() time.Duration { return d.now }}
	s.measure = func(i int) (trial, error) {
		factor := math.Exp(d.mood + d.noise*random.NormFloat64())
		if !d.steady {
			d.mood = min(max(d.mood+0.02*random.NormFloat64(), -0.35), 0.35)
			if random.IntN(30) == 0 {
				factor /= 2
			}
		}
		cpu := 0.02
		if d.cpu != nil {
			cpu = d.cpu(settings[i])
		}
		const gibs = float64(defaultTuneSize) / gib
		half := sample{
			bytes:   defaultTuneSize,
			elapsed: time.Duration(gibs / (d.speed(settings[i]) * factor) * 1e9),
			cpu:     time.Duration(gibs * cpu * math.Exp(d.noise*random.NormFloat64()) * 1e9),
		}
		d.now += 2 * half.elapsed
		return trial{read: half, write: half}, nil
	}
	return s
}

func choose(t *testing.T, s *search) Setting {
	field, err := s.run(halvingStages(len(s.settings)), defaultTuneTime)
	if err != nil {
		t.Fatal(err)
	}
	r := s.rate()
	return s.settings[r.cheapest(r.ties(field))]
}

func when(condition bool, factor float64) float64 {
	if condition {
		return factor
	}
	return 1
}

// landscapes have a top speed of 5.
var landscapes = map[string]func(Setting) float64{
	"separate effects": func(s Setting) float64 {
		return 5 * when(!s.OverlapEvents, 0.9) * when(s.SingleSubmit, 0.94) * when(s.BlockSize > mib, 0.93) *
			when(s.QueueDepth < 128, 0.97) * (1 - 0.04*math.Abs(math.Log2(float64(s.Parallelism))-1))
	},
	"best amount in flight": func(s Setting) float64 {
		return 5 * (1 - 0.07*math.Abs(math.Log2(s.inFlight()/(256*mib)))) * when(!s.OverlapEvents, 0.92)
	},
	"one lone winner": func(s Setting) float64 {
		return 4 * when(s == Setting{true, false, 4, 32, 8 * mib}, 1.25)
	},
}

func TestSearchOnANoisyDisk(t *testing.T) {
	const runs = 60
	for name, speed := range landscapes {
		var good, goodByOneSweep int
		for seed := range uint64(runs) {
			d := &modelDisk{speed: speed, noise: 0.05}
			s := d.search(t, seed)
			if speed(choose(t, s)) >= 0.95*5 {
				good++
			}
			if most := countTrials(halvingStages(64)); len(s.trials) > most || d.now > defaultTuneTime+3*time.Second {
				t.Errorf("%s, seed %d: %d trials of at most %d took %v", name, seed, len(s.trials), most, d.now)
			}
			first := slices.MaxFunc(s.trials[:64], func(a, b trial) int { return int(a.score() - b.score()) })
			if speed(s.settings[first.setting]) >= 0.95*5 {
				goodByOneSweep++
			}
		}
		t.Logf("%s: within 5%% in %d of %d runs, and by one sweep in %d", name, good, runs, goodByOneSweep)
		if good < runs*9/10 || good <= goodByOneSweep {
			t.Errorf("%s: want 9 runs in 10, and more than one sweep gets", name)
		}
	}
}

func TestSearchPicksTheCheapestOfATie(t *testing.T) {
	flat := func(Setting) float64 { return 5 }
	for seed := range uint64(20) {
		d := &modelDisk{speed: flat, noise: 0.003, steady: true, cpu: func(s Setting) float64 {
			return 0.02 * when(s.SingleSubmit, 1.3) * when(!s.OverlapEvents, 1.1)
		}}
		if got, want := choose(t, d.search(t, seed)), (Setting{false, true, 1, 32, mib}); got != want {
			t.Errorf("seed %d: chose %v; want %v", seed, got, want)
		}
		// Much less CPU outweighs more memory, and a real lead outweighs both.
		d = &modelDisk{speed: flat, noise: 0.003, steady: true, cpu: func(s Setting) float64 { return 0.02 * when(s.BlockSize == mib, 2) }}
		if got := choose(t, d.search(t, seed)); got.inFlight() != 256*mib || got.BlockSize != 8*mib {
			t.Errorf("seed %d: chose %v; want the smallest with large blocks", seed, got)
		}
		d.now, d.speed = 0, func(s Setting) float64 { return 5 * when(s.BlockSize == mib && s.Parallelism == 8, 1.04) }
		if got := choose(t, d.search(t, seed)); got.Parallelism != 8 || got.BlockSize != mib {
			t.Errorf("seed %d: chose %v; want a fastest", seed, got)
		}
	}
}

func TestSearchDropsPoorSettingsAndAlternates(t *testing.T) {
	d := &modelDisk{noise: 0.01, steady: true, speed: func(s Setting) float64 { return 5 * when(s.Parallelism != 2, 0.7) }}
	s := d.search(t, 1)
	choose(t, s)
	var order []int
	for _, trial := range s.trials[64:] {
		if order = append(order, trial.setting); s.settings[trial.setting].Parallelism != 2 {
			t.Fatalf("%v was tried again", s.settings[trial.setting])
		}
	}
	last, before := order[len(order)-finalists:], order[len(order)-2*finalists:len(order)-finalists]
	if slices.Reverse(last); !slices.Equal(last, before) {
		t.Errorf("the last rounds are not each other's reverse: %v", order)
	}
}

func TestOneLuckyTrialDoesNotWin(t *testing.T) {
	lucky, calls := Setting{true, false, 8, 128, 8 * mib}, 0
	d := &modelDisk{noise: 0.01, steady: true, speed: func(s Setting) float64 {
		if s != lucky {
			return 5
		}
		calls++
		return 4 * when(calls == 1, 2)
	}}
	if got := choose(t, d.search(t, 1)); got == lucky {
		t.Errorf("chose %v", got)
	}
}

func TestSearchOnASlowDiskStillTriesEverySetting(t *testing.T) {
	d := &modelDisk{noise: 0.01, steady: true, speed: func(s Setting) float64 { return landscapes["one lone winner"](s) / 50 }}
	s := d.search(t, 1)
	if got := choose(t, s); d.speed(got) != 0.1 || len(s.trials) > 2*64 {
		t.Errorf("chose %v in %d trials", got, len(s.trials))
	}
}

func TestCheckShowsAPoorChoice(t *testing.T) {
	d := &modelDisk{speed: landscapes["one lone winner"], noise: 0.05}
	check, err := d.search(t, 1).check(0, []stage{{64, 5}})
	if err != nil || d.speed(check.Best) != 5 || len(check.Ratios) != duelRounds || math.Abs(check.Ratio-0.8) > 0.04 || math.Abs(check.SweepRatio-0.8) > 0.08 {
		t.Fatalf("got %+v, %v; want a ratio of 0.8", check, err)
	}
	for _, p := range check.Points {
		if len(p.Read) != 5 {
			t.Errorf("a full sweep tried %v %d times", p.Setting, len(p.Read))
		}
	}
}

func TestSearchStopsAtAFailure(t *testing.T) {
	s, failure := (&modelDisk{}).search(t, 1), errors.New("no disk")
	s.measure = func(int) (trial, error) { return trial{}, failure }
	if _, err := s.run(halvingStages(64), 0); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
}
