"""The reader of the C headers, from which the bindings are generated, agrees with the compiler."""

import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "../src/bindings"))

from header import Header, Variable


def read(text):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.h").write_text("#include <stdint.h>\n" + text)
        return Header(Path(folder))


class Reader(unittest.TestCase):
    def test_constants_are_evaluated(self):
        header = read(
            "typedef int32_t mla_x; // MLA_X_NOT = 4\n"
            "enum { MLA_X_A = 0x10, MLA_X_B = 1 << 3, MLA_X_C = -1, MLA_X_D, MLA_X_E = 010 };"
        )
        self.assertEqual(list(header.enums["mla_x"].values.values()), [16, 8, -1, 0, 8])

    def test_each_declarator_is_a_field(self):
        header = read("typedef struct mla_s { int32_t a, *b; const float* const* c; } mla_s;")
        expected = [("a", "int32_t", ()), ("b", "int32_t", (False,)), ("c", "float", (True, True))]
        self.assertEqual(header.structs["mla_s"], [Variable(*each) for each in expected])

    def test_a_named_function_pointer_is_a_callback(self):
        callback = read("typedef float (*mla_f)(const void* a);").callbacks["mla_f"]
        self.assertEqual(callback.result, Variable("mla_f", "float", ()))
        self.assertEqual(callback.parameters, [Variable("a", "void", (True,))])

    def test_what_it_cannot_read_is_an_error(self):
        for field in ("int32_t a[4];", "int32_t a : 3;", "void (*a)(void);", "missing_t a;"):
            with self.subTest(field), self.assertRaisesRegex(ValueError, r"a\.h:2"):
                read(f"typedef struct mla_s {{ {field} }} mla_s;")


unittest.main()
