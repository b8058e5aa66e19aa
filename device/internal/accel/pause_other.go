//go:build !linux

package accel

import "time"

func pause(d time.Duration) { time.Sleep(d) }
