"""Whether the gateway stays right, and stays the same size, while its replicas fail and its clients leave.

`scenario` says what each request asks, must get, and suffers. `verdict` judges a reply, and `report` the whole run.
The gateway and each replica are processes of their own, on loopback. Linux only.
"""

HOST = "127.0.0.1"
