"""Whether the gateway stays right, and stays the same size, while its replicas fail and its clients leave.

`scenario` says what each request asks, must get, and suffers. `verdict` judges a reply, and `report` the whole run.
`runs` says what is killed when. Each gateway and each replica is a process of its own, on loopback. Linux only.
"""

HOST = "127.0.0.1"
