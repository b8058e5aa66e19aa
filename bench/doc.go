// Package bench measures the engine on a real disk, for the aiobench command.
//
// [Run] writes, reads back and verifies a file and reports the speeds.
// [IO] and [Tune] do the work of DeepSpeed's ds_io and ds_nvme_tune.
// [Compare] runs the engine and its peers in alternating rounds and holds the ratios against targets.
// [Doctor] says what a machine offers the engine, and [P2P] checks transfers between Ascend NPUs.
//
// They touch no existing file. Their own files lose their name as soon as they are
// created, so nothing is left even when the process is killed. Only some rows of
// Compare need names, in a folder that is removed before it returns.
//
// They charge the whole process's CPU time to the work that they time,
// so the figures hold only while the program does nothing else.
// Each result belongs to the caller, and has the JSON form that aiobench prints.
package bench
