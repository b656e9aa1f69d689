"""Each study shows its figure in a window, or saves it to the file that the command line names."""

import sys

from matplotlib import pyplot as plt


def show(figure):
    if len(sys.argv) > 1:
        figure.savefig(sys.argv[1], dpi=80)
    else:
        plt.show()
