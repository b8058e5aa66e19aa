// Package bench measures the engine on a real disk. It is all that the aiobench command does.
//
// [Run] writes, reads back and verifies a file and reports the speeds.
// [IO] and [Tune] do the work of DeepSpeed's ds_io and ds_nvme_tune.
// [Compare] runs the engine and its peers in alternating rounds and holds the ratios against targets.
//
// They work on files that lose their name as soon as they are created, so they
// touch no existing file and leave nothing behind, even when the process is killed.
// They charge the whole process's CPU time to the work that they time,
// so the figures hold only while the program does nothing else.
package bench
