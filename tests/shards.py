"""Packs folders of classes as people do, in an order that is not the folders'."""

import io
import json
import random
import tarfile


def rows_of(folder):
    files, classes = sorted(folder.glob("*/*")), sorted(path.name for path in folder.iterdir())
    random.Random(0).shuffle(files)
    return [(file, classes.index(file.parent.name)) for file in files], classes


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def as_tar(source, target, label=lambda file, index: (".cls", f"{index}\n"), key="{0}/{1}"):
    for split in ("train", "val"):
        rows, _ = rows_of(source / split)
        for shard in range(2):
            members = {}
            for file, index in rows[shard::2]:
                stem, (suffix, text) = key.format(file.parent.name, file.stem), label(file, index)
                members[stem + file.suffix] = file.read_bytes()
                members |= {stem + suffix: text.encode()} if suffix else {}
            write_tar(target / f"set-{split}-{shard:06}.tar", members)
    return target


def write_parquet(path, rows, classes, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [{"bytes": file.read_bytes(), "path": file.name} for file, _ in rows]
    table = pa.table({"image": images, "label": [label for _, label in rows]})
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, **options)


def as_parquet(source, target, row_group_size=5):
    for split, name in (("train", "train"), ("val", "validation")):
        rows, classes = rows_of(source / split)
        for shard in range(2):
            path = target / f"data/{name}-{shard:05}-of-00002.parquet"
            write_parquet(path, rows[shard::2], classes, row_group_size=row_group_size)
    return target
