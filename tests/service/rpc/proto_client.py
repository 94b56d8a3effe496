"""A client that knows only the descriptors of jobs.proto, and follows the comments of that file.

It imports nothing of Grouphead's, and its messages are in a pool of their own.
"""

import hashlib

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class ProtoClient:
    def __init__(self, descriptors, address, token):
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        self.service = pool.FindServiceByName("grouphead_api.v1.JobService")
        self.states = pool.FindEnumTypeByName("grouphead_api.v1.JobState").values_by_number
        self.called = set()
        self._channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._metadata = [("authorization", f"Bearer {token}")]

    def close(self):
        self._channel.close()

    def call(self, name, **fields):
        """Gives the answer, or all those of a stream."""
        method = self.service.methods_by_name[name]
        takes, gives = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        method.CopyToProto(described := descriptor_pb2.MethodDescriptorProto())
        kind = (
            self._channel.unary_stream if described.server_streaming else self._channel.unary_unary
        )
        send = kind(f"/{self.service.full_name}/{name}", takes.SerializeToString, gives.FromString)
        self.called.add(name)
        answer = send(takes(**fields), timeout=120, metadata=self._metadata)
        return list(answer) if described.server_streaming else answer

    def upload(self, path, content, chunk_bytes=2 << 20):
        """Gives an item for `inputs`."""
        file = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        received = (
            None if self.call("FindMissingInputs", sha256=[file["sha256"]]).sha256 else len(content)
        )
        while received != len(content):
            start = received or 0
            chunk = file | {"offset": start, "data": content[start : start + chunk_bytes]}
            received = self.call("UploadInput", chunk=chunk).received
        return file | {"path": str(path).removeprefix("/")}

    def wait(self, job_id):
        """The name of the job's last state, and the job."""
        job = self.call("WatchJob", job_id=job_id)[-1].job
        return self.states[job.state].name, job

    def download(self, job_id):
        return {
            path: b"".join(each.data for each in self.call("ReadFile", job_id=job_id, path=path))
            for path in self.call("ListFiles", job_id=job_id).sizes
        }
