"""Jobs whose nodes something else starts: a platform, mpirun, srun, qsub or a person.

Those nodes dial a coordinator. From then on the job is like one over ssh.

Reading order:
    situation                    whether this launcher is one of many
    replica, submit              the parts that it may play
    meeting, handshake           where nodes meet, and how they prove who they are
    reception, member            the two ends of the connection
"""
