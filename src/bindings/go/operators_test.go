package mla

import "testing"

const bf16One, bf16Two, bf16Three = uint16(0x3f80), uint16(0x4000), uint16(0x4040)

func expectAt[T Number](t *testing.T, context *Context, address Address, wanted ...T) {
	t.Helper()
	got := make([]T, len(wanted))
	expect(t, Read(context, got, address, nil), nil)
	expect(t, got, wanted)
}

func TestTopk(t *testing.T) {
	context := open(t, nil)
	args := &TopkArgs{Rows: 1, Len: 3, Topk: 2,
		Scores: onDevice[float32](t, context, 5, 1, 7), Indices: onDevice[int32](t, context, 0, 0)}
	expect(t, context.Topk(args, nil), nil)
	expectAt[int32](t, context, args.Indices, 0, 2)
}

func TestSelect(t *testing.T) {
	context := open(t, nil)
	rows := make([]uint16, 2*128)
	rows[0], rows[128] = bf16One, bf16Two
	data := onDevice(t, context, rows...)
	args := &SelectArgs{Batch: 1, Heads: 1, Q: data, Weights: onDevice[float32](t, context, 1),
		Cache:  &Cache{Format: FormatBf16, NumPages: 1, PageSize: 2, DQk: 128, Data: data},
		KvLens: onDevice[int32](t, context, 2), PageTable: onDevice[int32](t, context, 0), PageTableLen: 1,
		Topk: 1, Indices: onDevice[int32](t, context, 0)}
	args.WorkspaceBytes = must(context.SelectQuery(args)).WorkspaceBytes
	args.Workspace = onDevice(t, context, make([]uint8, args.WorkspaceBytes)...)
	expect(t, context.Select(args, nil), nil)
	expectAt[int32](t, context, args.Indices, 1)
}

func TestVsa(t *testing.T) {
	context := open(t, nil)
	one := onDevice(t, context, bf16One)
	args := &VsaArgs{Batch: 1, Heads: 1, D: 1, QLen: 1, Topk: 1, Q: one, K: one, V: one,
		Gate: onDevice(t, context, bf16Two), Out: onDevice[uint16](t, context, 0)}
	args.WorkspaceBytes = must(context.VsaQuery(args)).WorkspaceBytes
	args.Workspace = onDevice(t, context, make([]uint8, args.WorkspaceBytes)...)
	expect(t, context.Vsa(args, nil), nil)
	expectAt(t, context, args.Out, bf16Three)
}

func TestScan(t *testing.T) {
	context := open(t, nil)
	ones := onDevice[float32](t, context, 1, 1)
	args := &ScanArgs{Batch: 1, Channels: 1, Steps: 2, States: 1, U: onDevice[float32](t, context, 3, 4),
		Delta: ones, B: ones, C: ones, A: onDevice[float32](t, context, 0), Out: onDevice[float32](t, context, 0, 0)}
	expect(t, context.Scan(args, nil), nil)
	expectAt[float32](t, context, args.Out, 3, 7)
}

func TestPrepare(t *testing.T) {
	context := open(t, nil)
	values := onDevice[float32](t, context, 3, -3, 3, 3, 3, 3, 3, -3)
	normalized := &Transform{Width: 8, Format: FormatFp32, Values: values, Norm: NormRms, Epsilon: 7,
		Out: onDevice(t, context, make([]float32, 8)...)}
	rounded := &Transform{Width: 8, Format: FormatFp32, Values: values, OutFormat: FormatBf16,
		Out: onDevice(t, context, make([]uint16, 8)...)}
	expect(t, context.Prepare(&PrepareArgs{Tokens: 1}, []*Transform{normalized, rounded}, nil), nil)
	expectAt[float32](t, context, normalized.Out, 0.75, -0.75)
	expectAt(t, context, rounded.Out, bf16Three)
}

func TestPrefillAndPrepare(t *testing.T) {
	context := open(t, nil)
	row := make([]uint16, 8)
	row[0], row[1] = bf16Three, bf16One
	data, scratch := onDevice(t, context, row...), onDevice(t, context, make([]uint16, 8)...)
	args := &AttentionArgs{Batch: 1, Heads: 1, Q: data, Out: scratch,
		Cache:  &Cache{Format: FormatBf16, NumPages: 1, PageSize: 1, DQk: 8, Data: data},
		KvLens: onDevice[int32](t, context, 1), PageTable: onDevice[int32](t, context, 0), PageTableLen: 1}
	args.WorkspaceBytes = must(context.PrefillQuery(args)).WorkspaceBytes
	args.Workspace = onDevice(t, context, make([]uint8, args.WorkspaceBytes)...)
	widened := &Transform{Width: 8, Values: scratch, OutFormat: FormatFp32,
		Out: onDevice(t, context, make([]float32, 8)...)}
	expect(t, context.PrefillAndPrepare(args, &PrepareArgs{Tokens: 1}, widened, nil), nil)
	expectAt[float32](t, context, widened.Out, 3, 1)
}
