"""`rollbook serve`: a Starlette application that answers the front end's requests.

It may import `resources`, and nothing of the report.
"""
