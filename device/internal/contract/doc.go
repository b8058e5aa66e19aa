// Package contract holds the tests that the packages ascend and cuda must both pass.
package contract
