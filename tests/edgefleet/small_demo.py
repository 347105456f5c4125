"""Runs the demo with a tiny network in place of ResNet-18. Its argument is that network's file."""

import shutil
import sys

from edgefleet.demo import assets, script

assets.write_resnet18 = lambda path: shutil.copyfile(sys.argv[1], path)
script.run(stay=True)
