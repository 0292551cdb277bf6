"""SGLang as the engine. Begin with `engine.py`, which turns what the loop asks for into calls.

turns.py     a group's turns as calls to /generate
pool.py      which server gets a group, and what happens when one fails
server.py    one server over HTTP
process.py   a server that we start
naming.py    SGLang's names for weights, and the adapters that it can serve
install.py   whether the installed SGLang can serve a model
"""
