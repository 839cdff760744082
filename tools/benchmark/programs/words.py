"""Ordinary interpreter work: parse, count and serialise a few standard modules."""

import argparse
import ast
import collections
import difflib
import inspect
import json
import re

for module in (argparse, ast, difflib, inspect):
    text = inspect.getsource(module)
    words = collections.Counter(re.findall(r"\w+", ast.unparse(ast.parse(text))))
    json.loads(json.dumps(words.most_common(), indent=1))
