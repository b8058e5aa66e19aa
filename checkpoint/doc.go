// Package checkpoint saves the stores of one or many ranks to a shared folder or a
// bucket while training goes on, and restores them onto any number of ranks.
//
// Each rank commits and calls [Repo.Save]. Ranks never wait for each other: a step
// is complete once every rank of one attempt has finished, and only then does
// [Repo.Latest] return it. [Repo.Restore] reads one rank's rows and checks every byte.
//
// The shards are ordinary safetensors files, which PyTorch's torch.distributed.checkpoint
// loads as they are. docs/checkpoints.md is the manual, and specifies the layout.
package checkpoint
