"""Making a token store. A run on finished stores imports none of this.

build.py                 the steps, in order; origin.py names the store, and tells whether it is stale
sources.py               which files (remote.py for the hub; splits.py for those to leave out)
readers.py               their records (streams.py, json_values.py, tables.py, pretokenized.py, docstrings.py)
documents.py             plain documents; messages.py for conversations
parts.py, shards.py      tokenizing, and laying the tokens out, on the workers of pool.py
health.py                the report
"""
