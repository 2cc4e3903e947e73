"""Runs one cell as a browser would, and prints its output: cell.py NOTEBOOK_URL CODE."""

import json
import ssl
import sys
import urllib.request

import websocket

base, token = sys.argv[1].split("/lab?token=")
request = urllib.request.Request(f"{base}/api/kernels", b"{}", {"Authorization": f"token {token}"})
kernel = json.load(urllib.request.urlopen(request, context=ssl._create_unverified_context()))["id"]
address = f"ws{base.removeprefix('http')}/api/kernels/{kernel}/channels?token={token}"
socket = websocket.create_connection(address, origin=base, timeout=120, sslopt={"cert_reqs": ssl.CERT_NONE})
header = {"msg_id": "1", "msg_type": "execute_request", "session": "test", "username": "", "version": "5.3"}
content = {"code": sys.argv[2], "silent": False}
socket.send(json.dumps({"header": header, "parent_header": {}, "metadata": {}, "channel": "shell", "content": content}))
while (message := json.loads(socket.recv()))["msg_type"] not in ("stream", "error"):
    pass
print(message["content"].get("text") or message["content"])
