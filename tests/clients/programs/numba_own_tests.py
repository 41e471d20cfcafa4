"""Runs the tests of the driver that come with Numba, and prints the outcome of each."""

import sys
import unittest

from numba_shared import end_with_a_graph


class Outcomes(unittest.TextTestResult):
    def addSuccess(self, test):
        super().addSuccess(test)
        print("result passed", test.id())


if __name__ == "__main__":
    names = [f"numba.cuda.tests.{name}" for name in sys.argv[1:]]
    tests = unittest.defaultTestLoader.loadTestsFromNames(names)
    assert unittest.TextTestRunner(resultclass=Outcomes).run(tests).wasSuccessful()
    end_with_a_graph()
