"""Reads and rewrites the image in a store's one save, as docs/saved-format.md describes it."""

import json
import struct

from blake3 import blake3

PACK = b"takeback pack 1\n"


def seal(manifest, version=1):
    text = json.dumps(manifest).encode()
    return f"takeback-image {version} {len(text)} {blake3(text).hexdigest()}\n".encode() + text


class Save:
    """Each rewrite leaves all of the store's own hashes right, so only the guest can object."""

    def __init__(self, store):
        (self.path,) = store.glob("v1/*/saves/*.save")
        self.packs = self.path.parent.parent / "packs"
        self.heading, *lines = self.path.read_text().splitlines()
        self.summary, self.contents, self.digests = (json.loads(line[65:]) for line in lines)
        self.pieces = {}
        for pack in self.packs.glob("*.pack"):
            data, start = pack.read_bytes(), len(PACK)
            (count,) = struct.unpack("<I", data[-36:-32])
            for digest, length in struct.iter_unpack("<32sI", data[-36 - 36 * count : -36]):
                self.pieces[digest.hex()] = data[start : start + length]
                start += length
        self.root = json.loads(self.pieces[self.contents["root"]])
        self.session = json.loads(self.read(self.root["manifest"]))
        (entry,) = self.session["images"]
        self.image = self.read(entry["manifest"])

    def manifest(self):
        return json.loads(self.image.partition(b"\n")[2])

    def read(self, digests):
        return b"".join(self.pieces[digest] for digest in digests)

    def replace_image(self, image):
        new = {}

        def put(data):
            parts = [data[start : start + (1 << 18)] for start in range(0, len(data), 1 << 18)]
            new.update((blake3(part).hexdigest(), part) for part in parts)
            return [blake3(part).hexdigest() for part in parts]

        images = [self.session["images"][0] | {"manifest": put(image)}]
        session = put(json.dumps(self.session | {"images": images}).encode())
        (root,) = put(json.dumps(self.root | {"manifest": session}).encode())
        index = b"".join(
            struct.pack("<32sI", bytes.fromhex(digest), len(part)) for digest, part in new.items()
        )
        trailer = struct.pack("<I", len(new)) + blake3(index).digest()
        number, _, name = max(self.packs.glob("*.pack")).name.partition("-")
        pack = self.packs / f"{int(number) + 1:0{len(number)}}-{name}"
        pack.write_bytes(b"".join([PACK, *new.values(), index, trailer]))
        parts = [self.summary, self.contents | {"root": root}, sorted({*self.digests, *new})]
        lines = [f"{blake3(part.encode()).hexdigest()} {part}" for part in map(json.dumps, parts)]
        self.path.write_text("\n".join([self.heading, *lines, ""]))
