package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestPrune(t *testing.T) {
	eachStorage(t, func(t *testing.T, newRepo func(testing.TB) *Repo) {
		r, j := newRepo(t), newJob(1)
		must(t, r.Prune(t.Context(), 1))
		j.save(t, r, 1, "a", 2)
		j.save(t, r, 2, "a", 2)
		must(t, j.saveRank(t, r, 3, "a", 0, 2))
		j.save(t, r, 4, "a", 2)
		newJob(2).save(t, r, 4, "b", 1)
		must(t, j.saveRank(t, r, 5, "c", 0, 2)) // its other rank may yet come

		must(t, r.Prune(t.Context(), 2))
		wantList(t, r, "2 a complete", "4 b complete", "5 c incomplete")
		wantStep(t, r, 2, j)
		wantStep(t, r, 4, newJob(2))
		if steps, err := r.steps(t.Context()); len(steps) != 3 || err != nil {
			t.Errorf("the folders are %v, %v; want no empty ones", steps, err)
		}
	})
}

func TestDelete(t *testing.T) {
	eachStorage(t, func(t *testing.T, newRepo func(testing.TB) *Repo) {
		r, j := newRepo(t), newJob(1)
		j.save(t, r, 1, "a", 2)
		before := fileNames(t, r)
		j.save(t, r, 2, "a", 2)
		j.save(t, r, 2, "b", 1)
		must(t, r.Delete(t.Context(), 2))
		if after := fileNames(t, r); !slices.Equal(before, after) {
			t.Errorf("the files are %q; want %q", after, before)
		}
		wantLatest(t, r, 1)
		wantError(t, r.Delete(t.Context(), 2), fs.ErrNotExist)
		newJob(2).save(t, r, 2, "a", 2)
		wantStep(t, r, 2, newJob(2))
	})
}

func age(t *testing.T, r *Repo, by time.Duration) {
	t.Helper()
	for _, name := range fileNames(t, r) {
		must(t, os.Chtimes(r.files.Locate(name), time.Time{}, time.Now().Add(-by)))
	}
}

func TestPruneWaitsADayForMissingRanks(t *testing.T) {
	r := folderRepo(t)
	must(t, newJob(1).saveRank(t, r, 1, "a", 0, 2))
	age(t, r, 23*time.Hour)
	must(t, r.Prune(t.Context(), 1))
	wantList(t, r, "1 a incomplete")
	age(t, r, 25*time.Hour)
	must(t, r.Prune(t.Context(), 1))
	wantList(t, r)
}

func TestASaveOnAnotherMachineLastsUntilItsMarkerExpires(t *testing.T) {
	r, j := folderRepo(t), newJob(1)
	marker := markerName(0, newSaveID(""), process{"0123456789abcdef", 999999999})
	must(t, r.files.Touch(t.Context(), "step-000000001/attempt-a/"+marker))
	j.save(t, r, 2, "b", 1)
	age(t, r, 9*time.Minute)
	must(t, r.Prune(t.Context(), 1))
	wantList(t, r, "1 a saving", "2 b complete")
	wantError(t, j.saveRank(t, r, 1, "a", 0, 1), fs.ErrExist, "under way")

	age(t, r, 11*time.Minute)
	must(t, r.Prune(t.Context(), 1))
	wantList(t, r, "2 b complete")
}

func TestPruneDoesNotCountADamagedStep(t *testing.T) {
	r := folderRepo(t)
	for step := range int64(3) {
		newJob(1).save(t, r, step, "a", 1)
	}
	names := fileNames(t, r)
	must(t, os.Remove(r.files.Locate(names[len(names)-1])))
	must(t, r.Prune(t.Context(), 1))
	wantList(t, r, "1 a complete", "2 a damaged")
}

func TestFilesOfOthersAreLeftAlone(t *testing.T) {
	eachStorage(t, func(t *testing.T, newRepo func(testing.TB) *Repo) {
		r := newRepo(t)
		foreign := []string{
			"notes.txt",
			"step-000000000",
			"step-000000001/attempt-a/config.json",
			"step-000000001/attempt-a/model.safetensors",
			"step-000000001/attempt-a/rank-00000-of-00001.json.bak",
			"step-000000001/attempt-a/sub/rank-00000-of-00001.json",
			"step-000000002/best/rank-00000-of-00001.json",
			"step-000000002/rank-00000-of-00001.json",
			"step-1/attempt-a/rank-00000-of-00001.json",
		}
		for _, name := range foreign {
			must(t, r.files.Touch(t.Context(), name))
		}
		for step := int64(1); step <= 3; step++ {
			newJob(1).save(t, r, step, "a", 1)
		}
		must(t, r.Prune(t.Context(), 1))
		wantList(t, r, "3 a complete")
		must(t, r.Delete(t.Context(), 3))
		if got := fileNames(t, r); !slices.Equal(got, foreign) {
			t.Errorf("the files are %q; want %q", got, foreign)
		}
	})
}

func TestLinkedStepsAreReadButNeverRemoved(t *testing.T) {
	other, r := folderRepo(t), folderRepo(t)
	newJob(1).save(t, other, 1, "a", 1)
	newJob(2).save(t, r, 2, "a", 1)
	must(t, os.Symlink(other.files.Locate(stepFolder(1)), r.files.Locate(stepFolder(1))))
	must(t, r.Prune(t.Context(), 1))
	wantError(t, r.Delete(t.Context(), 1), fs.ErrInvalid, "symbolic link")
	wantStep(t, r, 1, newJob(1))
}

func TestAnUnreadableStepBlocksNoOther(t *testing.T) {
	const name = "step-000000003/attempt-a/rank-00000-of-00001.json"
	for words, spoil := range map[string]func(r *Repo){
		"leads nowhere": func(r *Repo) {
			must(t, r.Delete(t.Context(), 3))
			must(t, os.Symlink("unmounted", r.files.Locate(stepFolder(3))))
		},
		"later release": func(r *Repo) {
			must(t, os.WriteFile(r.files.Locate(name), (&record{Version: formatVersion + 1}).encode(), 0o666))
		},
		"permission denied": func(r *Repo) {
			r.files = interceptor{r.files, func(c call, do func() error) error {
				if c.name == name {
					return fs.ErrPermission
				}
				return do()
			}}
		},
	} {
		r := folderRepo(t)
		for step := range int64(4) {
			newJob(1).save(t, r, step, "a", 1)
		}
		spoil(r)
		if _, err := r.Latest(t.Context()); err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("Latest passed over the step: %v", err)
		}
		must(t, r.Delete(t.Context(), 2))
		wantError(t, r.Prune(t.Context(), 1), nil, "step 3 was left alone", words)
		wantError(t, r.Delete(t.Context(), 3), nil, words)
		wantList(t, r, "1 a complete", "3  unreadable")
	}
}

func TestPruneClearsWhatKilledSavesLeftInAKeptStep(t *testing.T) {
	r := folderRepo(t)
	newJob(1).save(t, r, 1, "a", 1)
	before, id := fileNames(t, r), newSaveID("")
	for _, name := range []string{shardName(0, id, 1), shardName(5, id, 1), markerName(0, id, thisProcess()), ".nvmeaio-" + strings.Repeat("A", 26) + ".tmp"} {
		must(t, os.WriteFile(filepath.Join(r.files.Locate("step-000000001/attempt-a"), name), nil, 0o666))
	}
	must(t, r.Prune(t.Context(), 1))
	if after := fileNames(t, r); !slices.Equal(before, after) {
		t.Errorf("the files are %q; want %q", after, before)
	}
}
