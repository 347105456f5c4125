"""The operator's dashboard: pages made on the server, which a little script keeps live.

A button calls the API's own route. A form that has typed text to parse has a route here, which
then calls the API's.
"""
