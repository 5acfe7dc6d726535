// One decode step, on the GPU if there is one.
package main

import (
	"fmt"
	"log"
	"math"

	mla "git.example/libmla.git/src/bindings/go"
)

const heads, dQk, dV = 16, 576, 512

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func bf16(value float32) uint16 { return uint16(math.Float32bits(value) >> 16) }

func main() {
	context := must(mla.NewContext(nil))
	defer context.Close()

	// A key of ones and a key of threes. Zero queries weigh them alike.
	keys := make([]uint16, 2*dQk)
	for col := 0; col < dQk; col++ {
		keys[col], keys[dQk+col] = bf16(1), bf16(3)
	}
	out := make([]uint16, heads*dV)
	args := &mla.AttentionArgs{
		Batch: 1,
		Heads: heads,
		Q:     must(mla.Upload(context, make([]uint16, heads*dQk))),
		Cache: &mla.Cache{
			Format:   mla.FormatBf16,
			NumPages: 2,
			PageSize: 1,
			DQk:      dQk,
			Data:     must(mla.Upload(context, keys)),
		},
		KvLens:       must(mla.Upload(context, []int32{2})),
		PageTable:    must(mla.Upload(context, []int32{1, 0})),
		PageTableLen: 2,
		Out:          must(mla.Upload(context, out)),
	}
	needs := must(context.DecodeQuery(args))
	args.Plan, args.PlanBytes = must(context.Malloc(needs.PlanBytes)), needs.PlanBytes
	args.Workspace, args.WorkspaceBytes = must(context.Malloc(needs.WorkspaceBytes)), needs.WorkspaceBytes

	check(context.GetSchedMeta(args, nil)) // once a step
	check(context.Decode(args, nil))       // once a layer
	check(mla.Read(context, out, args.Out, nil))
	for _, value := range out {
		if value != bf16(2) {
			log.Fatalf("%s gave a wrong result", needs.Kernel)
		}
	}
	fmt.Printf("%s gave the mean 2\n", needs.Kernel)

	for _, address := range []mla.Address{
		args.Q, args.Cache.Data, args.KvLens, args.PageTable, args.Out, args.Plan, args.Workspace,
	} {
		check(context.Free(address))
	}
}
