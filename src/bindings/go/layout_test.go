package mla

import (
	"fmt"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

func snakeCase(name string) string {
	return strings.ToLower(name[:1] + regexp.MustCompile("[A-Z]|[0-9]+").ReplaceAllString(name[1:], "_$0"))
}

// Of a struct and all that it leads to.
func claims(kind reflect.Type) (all []string) {
	for kind.Kind() == reflect.Pointer {
		kind = kind.Elem()
	}
	if kind.Kind() != reflect.Struct || kind == reflect.TypeOf(KernelName{}) {
		return nil
	}
	name := "mla_" + snakeCase(kind.Name())
	all = append(all, fmt.Sprintf("sizeof(%s) == %d", name, kind.Size()))
	for _, field := range reflect.VisibleFields(kind) {
		all = append(all,
			fmt.Sprintf("offsetof(%s, %s) == %d", name, snakeCase(field.Name), field.Offset),
			fmt.Sprintf("sizeof(((%s*)0)->%s) == %d", name, snakeCase(field.Name), field.Type.Size()))
		all = append(all, claims(field.Type)...)
	}
	return all
}

// The C compiler checks each struct's layout against the header.
func TestStructsMatchTheHeader(t *testing.T) {
	source := "#include <mla/backward.h>\n#include <mla/prepare.h>\n#include <mla/select.h>\n#include <stddef.h>\n"
	for _, args := range []any{ContextArgs{}, AttentionArgs{}, AppendArgs{}, GatherArgs{}, MergeArgs{},
		TopkArgs{}, SelectArgs{}, VsaArgs{}, ScanArgs{}, StepStrides{},
		PrefillBackwardArgs{}, VsaBackwardArgs{}, ScanBackwardArgs{}} {
		for _, claim := range claims(reflect.TypeOf(args)) {
			source += fmt.Sprintf("_Static_assert(%s, %q);\n", claim, claim)
		}
	}
	if !strings.Contains(source, "offsetof(mla_cache_strides, page)") {
		t.Fatal("the nested structs were not reached")
	}
	compiler := exec.Command("sh", "-c", "cc -fsyntax-only -xc - $(pkg-config --cflags mla)")
	compiler.Stdin = strings.NewReader(source)
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
