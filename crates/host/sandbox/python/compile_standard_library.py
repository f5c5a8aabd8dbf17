"""Writes the bytecode that slim images and uv's interpreters are shipped without.

A sandbox cannot write it, so would compile each module again at every start.
"""

import compileall
import os
import re
import sysconfig

library = sysconfig.get_path("stdlib")
if os.access(library, os.W_OK):
    unused = re.escape(library) + r"/(.*/)?(site-packages|tests?|idlelib|lib2to3)/"
    compileall.compile_dir(library, maxlevels=3, rx=re.compile(unused), quiet=2)
