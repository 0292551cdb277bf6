"""From a file to the tokens of a prompt. The top-level `prompts.py` puts these steps together.

sources, datafiles    a flag's sources to tables of rows
columns, cells        which column holds what, and a value out of a row
rows                  a row to its messages (`messages`) and its gold answer (`golds`)
chat, repairs         messages to text and tokens, with nothing lost
turns, tool_calls     that text as the policy's turns and the rest, for an episode or a warm-up
screening             the pass at start-up that keeps the rows that fit (`limits`), and `preview` of the first
dataset               `Prompts`, which the rest of the run draws from
"""
