// The module's path is the repository's address with ".git", and then this folder. After changing it,
// run src/bindings/generate.py, which copies it to the example and the manual.
module git.example/libmla.git/src/bindings/go

go 1.21
