"""An HTTP server for one language model, with OpenAI's API. It needs the extra `serve`.

`server.py` starts it, `guards.py` sees each request first, and `app.py` has the endpoints.
"""
