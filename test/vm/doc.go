// Vm runs the tests on other Linux kernels, in virtual machines with an emulated
// NVMe drive, and kills each machine while a store commits.
//
//	go run ./test/vm [flags] [KERNEL,SECTOR,MEMLOCK ...]
//
// It needs QEMU and Debian's apt, and neither root nor KVM. See CONTRIBUTING.md.
package main
