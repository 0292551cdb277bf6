"""From a file to the tokens of a prompt. The top-level `prompts.py` puts these steps together.

sources, datafiles    a flag's sources to tables of rows
columns, cells        which column holds what, and a value out of a row
rows                  a row to its messages (`messages`) and its gold answer (`golds`)
chat                  messages to text and tokens; `turns` and `tool_calls` go on from there in an episode
screening             the pass at start-up that keeps the rows that fit (`limits`), and `preview` of the first
dataset               `Prompts`, which the rest of the run draws from
"""
