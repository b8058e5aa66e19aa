//go:build !linux

package main

import "log"

func main() { log.Fatal("vm: this command needs Linux") }
