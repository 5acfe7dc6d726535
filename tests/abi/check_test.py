"""The ABI check passes on the real headers, and fails on each kind of change."""

import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = sys.argv.pop()


def check(before="", after=""):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(HERE / "../../include/mla", Path(folder, "mla"))
        header = Path(folder, "mla/mla.h")
        assert before in header.read_text()
        header.write_text(header.read_text().replace(before, after))
        command = [sys.executable, "-B", HERE / "check.py", LIBRARY, "--include", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode, result.stderr


class Abi(unittest.TestCase):
    def test_matches_the_baseline(self):
        self.assertEqual(check(), (0, ""))

    def test_changes_are_named(self):
        for before, after, phrase in [
            ("MLA_MASK_WINDOW = 3", "MLA_MASK_WINDOW = 7", "constant MLA_MASK_WINDOW mla_mask 3"),
            (
                "  int64_t num_pages;",
                "int64_t a; int64_t num_pages;",
                "mla_cache.num_pages int64_t",
            ),
            ("} mla_strides;", "int64_t added; } mla_strides;", "size mla_strides 24"),
            ("} mla_cache;", "int32_t added; } mla_cache;", "padding mla_cache 0"),
            ("uint64_t bytes, void** pointer", "uint32_t bytes, void** pointer", "mla_malloc("),
            ("} mla_cache;", "int64_t added; } mla_cache;", "--add to promise these too"),
        ]:
            with self.subTest(after):
                status, message = check(before, after)
                self.assertEqual(status, 1)
                self.assertIn(phrase, message)


unittest.main()
