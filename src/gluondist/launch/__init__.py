"""The launcher: plan, start, supervise, report. It never imports MXNet.

Reading order:
    main, options, command       what was asked for
    starters, nodes, ssh, link   getting an agent onto each host, and talking to it
    preflight, survey, plan      checking the hosts, and the job as data
    agent, child, tree, ports    one host's processes
    job, supervise, outcome      attempts, and why each ended
    rendezvous/                  where a platform starts the nodes, and they dial in
"""
