module libmla

go 1.21
