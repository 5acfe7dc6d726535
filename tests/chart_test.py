"""docs/chart.py, as a user runs it."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

SCRIPT = Path(__file__).parents[1] / "docs" / "chart.py"


def chart(results):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "results.csv").write_text("name,device,time_us,peer_us\n" + results)
        Path(folder, "peers.csv").write_text("name,gpu,floor_us\na,G1,5\nb,G1,\na,G2,1\n")
        command = [sys.executable, SCRIPT, "results.csv", "--peers", "peers.csv"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


class ChartTest(unittest.TestCase):
    def test_bars_are_shares_of_the_peers_time(self):
        svg = ElementTree.fromstring(chart("a,<G1>,10,40\nb,<G1>,10,20\nc,<G1>,1,\n").stdout)
        labels = [element.text for element in svg]
        widths = [float(svg[labels.index(name) + 1].get("width")) for name in "ab"]
        self.assertAlmostEqual(widths[1] / widths[0], 2, places=2)
        self.assertIn("4.00x", labels)
        self.assertNotIn("c", labels)

    def test_a_bar_that_passes_the_axis_says_its_length(self):
        svg = ElementTree.fromstring(chart("a,G1,30,10\n").stdout)
        self.assertIn("300%", [element.text for element in svg])

    def test_a_wrong_result_is_not_drawn(self):
        done = chart("a,G1,,\n")
        self.assertEqual((done.returncode, done.stdout), (2, ""))
        self.assertIn("a: time_us is ''", done.stderr)


if __name__ == "__main__":
    unittest.main()
