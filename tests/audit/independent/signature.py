"""RFC 8785 and RFC 8032."""

import hashlib
import json
from decimal import Decimal

P = 2**255 - 19
ORDER = 2**252 + 27742317777372353535851937790883648493
D = -121665 * pow(121666, -1, P) % P


def h(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def jcs(value):
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: name.encode("utf-16-be"))
        return "{" + ",".join(f"{jcs(name)}:{jcs(value[name])}" for name in names) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(jcs, value)) + "]"
    if isinstance(value, float):
        number = Decimal(repr(value + 0.0)).normalize()
        return format(number, "f" if value == 0 or 1e-6 <= abs(value) < 1e21 else "e")
    return json.dumps(value, ensure_ascii=False)


def add(a, b):
    cross = D * a[0] * b[0] * a[1] * b[1]
    x = (a[0] * b[1] + a[1] * b[0]) * pow(1 + cross, -1, P)
    y = (a[1] * b[1] + a[0] * b[0]) * pow(1 - cross, -1, P)
    return x % P, y % P


def times(scalar, point):
    total = (0, 1)
    for bit in bin(scalar)[2:]:
        total = add(add(total, total), point if bit == "1" else (0, 1))
    return total


def point_of(encoded):
    sign, y = divmod(int.from_bytes(encoded, "little"), 2**255)
    square = (y * y - 1) * pow(D * y * y + 1, -1, P) % P
    x = pow(square, (P + 3) // 8, P)
    if (x * x - square) % P:
        x = x * pow(2, (P - 1) // 4, P) % P
    if (x * x - square) % P:
        raise ValueError("not on the curve")
    return (x if x % 2 == sign else P - x), y


def signature_holds(receipt):
    key, signature = bytes.fromhex(receipt["signer"][8:]), bytes.fromhex(receipt["signature"])
    message = jcs({name: value for name, value in receipt.items() if name != "signature"})
    digest = hashlib.sha512(signature[:32] + key + message.encode()).digest()
    challenge, s = int.from_bytes(digest, "little"), int.from_bytes(signature[32:], "little")
    base = point_of((4 * pow(5, -1, P) % P).to_bytes(32, "little"))
    right = add(point_of(signature[:32]), times(challenge % ORDER, point_of(key)))
    return s < ORDER and times(s, base) == right
