package device

import (
	"path/filepath"
	"runtime"
)

// A layout says what a component is called and where its vendor puts it.
type layout struct {
	title string
	names []string
	visit func(*search)
}

var layouts = map[Component]layout{
	CANN:          {"CANN", []string{"libascendcl.so", "libacl_rt.so"}, (*search).cann},
	HCCL:          {"HCCL", []string{"libhccl.so", "libhcomm.so"}, (*search).cann},
	CustomP2P:     {"HCCL custom P2P operators", []string{"libhccl_custom_p2p.so"}, (*search).customOperators},
	CUDA:          {"CUDA driver", []string{"libcuda.so.1", "libcuda.so"}, (*search).cuda},
	NVSHMEMHost:   {"NVSHMEM host library", []string{"libnvshmem_host.so", "libnvshmem_host.so.3"}, (*search).nvshmemLibrary},
	NVSHMEMDevice: {"NVSHMEM device library", []string{"libnvshmem_device.a"}, (*search).nvshmemLibrary},
	NVSHMEMHeader: {"NVSHMEM header", []string{"nvshmem.h"}, (*search).nvshmemHeader},
}

// machine is the processor's name in folder names, and cudaTarget the CUDA
// toolkit's folder for it.
var machine, cudaTarget = func() (string, string) {
	if runtime.GOARCH == "arm64" {
		return "aarch64", "targets/sbsa-linux"
	}
	return "x86_64", "targets/x86_64-linux"
}()

func (s *search) cannHints() []string {
	return s.hints("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")
}

// cannInstalls returns where CANN's installer puts it under each of parents.
func cannInstalls(parents []string) []string {
	var roots []string
	for _, p := range parents {
		roots = append(roots, filepath.Join(p, "Ascend/cann"), filepath.Join(p, "Ascend/ascend-toolkit/latest"))
	}
	return roots
}

func (s *search) cannDefaults() []string {
	return cannInstalls(append(s.hints("HOME"), s.system("usr/local")...))
}

func (s *search) cann() {
	conda := s.hints("CONDA_PREFIX")
	s.look(s.cannHints(), "lib64", "lib")
	s.look(cannInstalls(conda), "lib64")
	s.look(conda, "lib")
	s.look(s.hintList("LD_LIBRARY_PATH", ":;"), ".")
	s.look(s.cannDefaults(), "lib64")
	s.look(s.systemLibraries(), ".")
}

func (s *search) customOperators() {
	conda := s.hints("CONDA_PREFIX")
	s.look(s.hintList("ASCEND_CUSTOM_OPP_PATH", ":"), "lib64")
	s.vendors(s.hints("ASCEND_OPP_PATH"), "vendors")
	s.vendors(s.cannHints(), "opp/vendors")
	s.vendors(cannInstalls(conda), "opp/vendors")
	s.look(conda, "lib")
	s.look(s.hintList("LD_LIBRARY_PATH", ":;"), ".")
	s.vendors(s.cannDefaults(), "opp/vendors")
	s.look(s.systemLibraries(), ".")
}

// vendors searches the operator packages in sub of each of roots, starting
// with the one that the vendor's example installs.
func (s *search) vendors(roots []string, sub string) {
	for _, root := range roots {
		dir := filepath.Join(root, sub)
		for _, name := range append([]string{"cust"}, s.list(dir)...) {
			s.look([]string{filepath.Join(dir, name)}, "lib64")
		}
	}
}

// No wheel holds the driver. A toolkit's compat folder is left to
// LD_LIBRARY_PATH, because it fails under a newer kernel module.
func (s *search) cuda() {
	s.look(s.hints("CUDA_HOME", "CUDA_PATH"), "lib64", "lib")
	s.look(s.hints("CONDA_PREFIX"), "lib")
	s.look(s.hintList("LD_LIBRARY_PATH", ":;"), ".")
	s.look(s.systemLibraries(), ".")
	s.look(s.system("usr/local/nvidia/lib64", "usr/lib/wsl/lib", "run/opengl-driver/lib"), ".")
}

func (s *search) nvshmemHints() []string { return s.hints("NVSHMEM_HOME", "NVSHMEM_PREFIX") }

func (s *search) nvshmemLibrary() {
	subfolders := []string{"lib", "lib64", "cuda/lib", "cuda/lib64", "lib/x64"}
	s.look(s.nvshmemHints(), subfolders...)
	s.look(s.sitePackages(), "nvidia/nvshmem/lib")
	s.look(s.hints("CONDA_PREFIX"), "lib", cudaTarget+"/lib")
	s.look(s.hintList("LD_LIBRARY_PATH", ":;"), ".")
	s.look(s.systemLibraries(), ".")
	s.look(s.system("usr/local/nvshmem", "usr/local/cuda", "usr/local"), subfolders...)
	// NVIDIA's packages keep one folder for each major version of CUDA.
	for _, dir := range s.system("usr/lib/"+machine+"-linux-gnu/nvshmem", "usr/lib64/nvshmem") {
		s.look([]string{dir}, numbered(s.list(dir), "", "")...)
	}
}

// The header's order mirrors the libraries', so that the best of each belong
// to one install.
func (s *search) nvshmemHeader() {
	s.look(s.nvshmemHints(), "include")
	s.look(s.sitePackages(), "nvidia/nvshmem/include")
	s.look(s.hints("CONDA_PREFIX"), "include", cudaTarget+"/include")
	for _, dir := range append(s.hintList("LD_LIBRARY_PATH", ":;"), s.systemLibraries()...) {
		if prefix, name := filepath.Split(dir); (name == "lib" || name == "lib64") && filepath.Clean(prefix) != s.root {
			s.look([]string{prefix}, "include")
		}
	}
	s.look(s.system("usr/local", "usr", "usr/local/nvshmem", "usr/local/cuda"), "include")
	include := s.system("usr/include")
	s.look(include, numbered(s.list(include[0]), "nvshmem_", "")...)
}
