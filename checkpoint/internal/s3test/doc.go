// Package s3test gives tests a real S3 server on loopback, and a proxy that makes it fail.
package s3test
