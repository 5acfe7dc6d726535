"""The AMD code report finds the main loop of a kernel."""

import runpy
import unittest
from collections import Counter
from pathlib import Path

REPORT = runpy.run_path(str(Path(__file__).parent.parent / ".ci" / "amd_report.py"))
GFX942 = REPORT["TARGETS"]["gfx942"]


def main_loop(*lines, target=GFX942, needed=None):
    """A line is a name, or a branch and the number of the line that it goes to."""
    text = ""
    for index, line in enumerate(lines):
        name, *to = line.split()
        text += f"\t{name} v0 // {0x1000 + 4 * index:012X}: BF800000"
        text += f" <kernel+0x{4 * int(to[0]):x}>\n" if to else "\n"
    return dict(REPORT["main_loop"](REPORT["parse_code"](text, target), needed))


class AmdReportTest(unittest.TestCase):
    def test_takes_the_inner_loop_with_all_its_products_and_no_rare_branch(self):
        mix = main_loop(
            "s_mov_b32",
            "global_load_dword",
            "ds_read_b128",
            "v_mfma_f32_16x16x16_bf16",
            "s_cbranch_scc1 6",
            "v_mfma_f32_16x16x16_bf16",
            "s_cbranch_execz 8",
            "v_mul_f32",
            "s_cbranch_scc0 2",
            "s_cbranch_scc0 1",
            "s_endpgm",
        )
        self.assertEqual(mix, {"lds": 1, "matrix": 2, "scalar": 3})

    def test_takes_the_shortest_way_that_has_the_needed_products(self):
        product = "v_mfma_f32_16x16x16_bf16"
        lines = "s_cbranch_scc1 2", product, "s_cbranch_scc1 4", product, product, "s_branch 0"
        for needed in (1, 2, 3):
            self.assertEqual(main_loop(*lines, needed=needed), {"matrix": needed, "scalar": 3})

    def test_a_product_outside_every_loop_does_not_count(self):
        mix = main_loop("v_mfma_f32_16x16x16_bf16", "v_add_f32", "s_cbranch_scc0 1", "s_endpgm")
        self.assertEqual(mix, {})

    def test_the_narrow_mfma_does_not_count_for_gfx950(self):
        lines = "v_mfma_f32_16x16x16_bf16", "s_cbranch_scc0 0", "s_endpgm"
        self.assertEqual(main_loop(*lines, target=REPORT["TARGETS"]["gfx950"]), {})

    def test_the_share_weighs_instructions_by_their_cycles(self):
        self.assertEqual(REPORT["matrix_share"](Counter(matrix=3, valu=3, lds=1), GFX942), 0.75)

    def test_registers_or_lds_limit_the_waves(self):
        for registers, lds, waves in [(129, 0, 12), (300, 0, 4), (32, 20_000, 12), (32, 0, 32)]:
            resources = {
                "vgpr_count": registers,
                "group_segment_fixed_size": lds,
                "max_flat_workgroup_size": 256,
            }
            self.assertEqual(REPORT["waves_per_cu"](resources, GFX942), waves)


if __name__ == "__main__":
    unittest.main()
