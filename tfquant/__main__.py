import sys

from tfquant_command.launch import launch

sys.exit(launch())
