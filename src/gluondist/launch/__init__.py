"""The launcher: plan, start, supervise, report. It never imports MXNet.

`main` reads the flags, `plan` turns them into data, an `agent` on each host starts that host's
share, `supervise` decides when the job is over, and `report` says why.
"""
