"""Print the lowest version that setup.cfg allows of each requirement of the core, and of extras."""

import configparser
import re
import sys

config = configparser.ConfigParser()
config.read("setup.cfg")
lists = [config["options"]["install_requires"]]
lists += [config["options.extras_require"][extra] for extra in sys.argv[1:]]
for name, floor in re.findall(r"^([\w-]+)>=([\d.]+)", "\n".join(lists), re.MULTILINE):
    print(f"{name}=={floor}")
