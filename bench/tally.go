package bench

import "time"

// A tally adds up one direction.
type tally struct {
	sample
	latency histogram
}

func (t *tally) result() Direction {
	return Direction{
		Bytes:            t.bytes,
		Seconds:          t.elapsed.Seconds(),
		BytesPerSecond:   t.bytesPerSecond(),
		IOPS:             quotient(float64(t.latency.count()), t.elapsed.Seconds()),
		LatencyP50:       t.latency.quantile(0.5),
		LatencyP99:       t.latency.quantile(0.99),
		CPUSecondsPerGiB: t.cpuPerGiB(),
	}
}

// tallies add up both directions.
type tallies struct {
	reads, writes tally
	mixed         bool
}

func (t *tallies) of(write bool) *tally {
	if write {
		return &t.writes
	}
	return &t.reads
}

// add charges work to its directions. In a mixed run both get all the time, and the CPU by their bytes.
func (t *tallies) add(spent sample, reads, writes int64) {
	for to, bytes := range map[*tally]int64{&t.reads: reads, &t.writes: writes} {
		if bytes > 0 || t.mixed {
			to.bytes += bytes
			to.elapsed += spent.elapsed
			to.cpu += time.Duration(float64(spent.cpu) * float64(bytes) / float64(reads+writes))
		}
	}
}
