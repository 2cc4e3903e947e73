"""Lambda Cloud, with its recorded instance types and images."""

import json

from . import world
from .world import Machine, Refusal, demand, settings, unless

# It goes on billing.
AFTER_POWER_OFF = "stopped"
keys = {"laptop": "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA laptop"}


def error(status, code):
    return Refusal(status, {"error": {"code": code, "message": code.split("/")[-1].replace("-", " ")}})


THROTTLED, INVALID = error(429, "global/rate-limited"), error(400, "global/invalid-parameters")


def recorded(name):
    return json.loads((world.SPECS / f"lambda/replies/{name}.json").read_text())["data"]


def purpose(request):
    return request.path.split("/")[-1] if "instance-operations" in request.path else "read"


def plant(name, tags):
    Machine("lambda", name, {"instance_type_name": "gpu_1x_a10", "region_name": "us-east-1"}, tags=tags)


def shown(machine):
    status = {"running": "active", "stopped": "unhealthy", "dying": "terminating", "gone": "terminated"}[machine.state]
    return {
        "id": machine.id,
        "name": machine.name,
        "status": status,
        "ip": machine.address,
        "private_ip": machine.address,
        "region": {"name": machine.request["region_name"]},
        "instance_type": recorded("instance-types")[machine.request["instance_type_name"]]["instance_type"],
        "tags": [{"key": key, "value": value} for key, value in machine.tags.items()],
        "jupyter_token": "never-to-be-stored",
    }


def launch(body):
    kind = recorded("instance-types")[body["instance_type_name"]]
    demand(unless(len(body["ssh_key_names"]) == 1 and body["user_data"].startswith("#!"), "keys or script"), INVALID)
    if body["ssh_key_names"][0] not in keys or all(
        one["family"] != body["image"]["family"] for one in recorded("images")
    ):
        raise error(404, "global/object-does-not-exist")
    place, regions = f"{body['instance_type_name']} {body['region_name']}", kind["regions_with_capacity_available"]
    if world.is_sold_out(place) or all(one["name"] != body["region_name"] for one in regions):
        raise error(400, "instance-operations/launch/insufficient-capacity")
    guest = {"gpus": kind["instance_type"]["specs"]["gpus"], "user": "ubuntu", "keys": [keys[body["ssh_key_names"][0]]]}
    tags = {tag["key"]: tag["value"] for tag in body["tags"]}
    return {
        "instance_ids": [Machine("lambda", body["name"], body, body["user_data"], tags=tags, place=place, **guest).id]
    }


def find(id):
    found = [one for one in world.visible("lambda") if one.id == id]
    if not found:
        raise error(404, "global/object-does-not-exist")
    return found[0]


def handle(request):
    if request.token != settings["key"]:
        raise error(401, "global/invalid-api-key")
    api, path, more = world.contract("lambda/openapi.json"), request.path.removeprefix("/api/v1/"), {}
    operation = world.check_openapi(api, request, INVALID, newer=["page_token"])
    if path == "instance-types":
        data = recorded(path)
    elif path == "ssh-keys" and request.method == "POST":
        demand(unless(request.json["name"] not in keys, "the key is there already"), INVALID)
        keys[request.json["name"]] = request.json["public_key"]
        data = request.json | {"id": "1"}
    elif path == "ssh-keys":
        data = [{"name": name, "public_key": key} for name, key in keys.items()]
    elif path == "instances":
        live = [one for one in world.visible("lambda") if one.state != "gone"]
        some, more["page_token"] = world.page(live, request.query.get("page_token"))
        data = list(map(shown, some))
    elif purpose(request) == "launch":
        data = launch(request.json)
    elif purpose(request) == "terminate":
        [machine] = map(find, request.json["instance_ids"])
        machine.delete(request)
        data = {"terminated_instances": [shown(machine)]}
    else:
        data = shown(find(path.removeprefix("instances/")))
    return 200, world.checked_reply(api, operation, 200, {"data": data}) | more
