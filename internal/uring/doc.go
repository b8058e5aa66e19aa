// Package uring is a thin binding of the io_uring kernel interface. It keeps
// the kernel's names and holds no policy. It is empty off Linux.
package uring
