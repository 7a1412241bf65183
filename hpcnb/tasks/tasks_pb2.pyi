# ruff: noqa
# fmt: off
# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

ASSIGNED: State
CANCELLED: State
DESCRIPTOR: _descriptor.FileDescriptor
FINISHED: State
QUEUED: State
RUNNING: State

class Assign(_message.Message):
    __slots__ = ["count"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ["add_dependency", "assign", "cancel", "count", "finish", "queue", "receive", "remove_dependency", "renew", "requeue", "status"]
    ADD_DEPENDENCY_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_DEPENDENCY_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    REQUEUE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    add_dependency: Dependency
    assign: Assign
    cancel: Target
    count: Count
    finish: Target
    queue: Queue
    receive: Receive
    remove_dependency: Dependency
    renew: Renew
    requeue: Target
    status: Status
    def __init__(self, assign: _Optional[_Union[Assign, _Mapping]] = ..., queue: _Optional[_Union[Queue, _Mapping]] = ..., receive: _Optional[_Union[Receive, _Mapping]] = ..., finish: _Optional[_Union[Target, _Mapping]] = ..., cancel: _Optional[_Union[Target, _Mapping]] = ..., requeue: _Optional[_Union[Target, _Mapping]] = ..., add_dependency: _Optional[_Union[Dependency, _Mapping]] = ..., remove_dependency: _Optional[_Union[Dependency, _Mapping]] = ..., renew: _Optional[_Union[Renew, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., count: _Optional[_Union[Count, _Mapping]] = ...) -> None: ...

class Count(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Counts(_message.Message):
    __slots__ = ["assigned", "cancelled", "finished", "queued", "running"]
    ASSIGNED_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    assigned: int
    cancelled: int
    finished: int
    queued: int
    running: int
    def __init__(self, assigned: _Optional[int] = ..., queued: _Optional[int] = ..., running: _Optional[int] = ..., finished: _Optional[int] = ..., cancelled: _Optional[int] = ...) -> None: ...

class Dependency(_message.Message):
    __slots__ = ["child", "parent"]
    CHILD_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    child: int
    parent: int
    def __init__(self, parent: _Optional[int] = ..., child: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ["secret", "version"]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    secret: str
    version: str
    def __init__(self, version: _Optional[str] = ..., secret: _Optional[str] = ...) -> None: ...

class Page(_message.Message):
    __slots__ = ["attempt", "bundle", "ended_at", "instance", "parent_count", "parents", "queued_at", "queued_from", "reason", "started_at", "state", "unmet"]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    PARENT_COUNT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_AT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FROM_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UNMET_FIELD_NUMBER: _ClassVar[int]
    attempt: _containers.RepeatedScalarFieldContainer[int]
    bundle: _containers.RepeatedScalarFieldContainer[str]
    ended_at: _containers.RepeatedScalarFieldContainer[float]
    instance: _containers.RepeatedScalarFieldContainer[str]
    parent_count: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    queued_at: _containers.RepeatedScalarFieldContainer[float]
    queued_from: _containers.RepeatedScalarFieldContainer[int]
    reason: _containers.RepeatedScalarFieldContainer[str]
    started_at: _containers.RepeatedScalarFieldContainer[float]
    state: _containers.RepeatedScalarFieldContainer[State]
    unmet: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, state: _Optional[_Iterable[_Union[State, str]]] = ..., bundle: _Optional[_Iterable[str]] = ..., queued_from: _Optional[_Iterable[int]] = ..., instance: _Optional[_Iterable[str]] = ..., attempt: _Optional[_Iterable[int]] = ..., reason: _Optional[_Iterable[str]] = ..., queued_at: _Optional[_Iterable[float]] = ..., started_at: _Optional[_Iterable[float]] = ..., ended_at: _Optional[_Iterable[float]] = ..., unmet: _Optional[_Iterable[int]] = ..., parent_count: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ...) -> None: ...

class Queue(_message.Message):
    __slots__ = ["bundle", "id", "queued_from"]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FROM_FIELD_NUMBER: _ClassVar[int]
    bundle: str
    id: int
    queued_from: int
    def __init__(self, id: _Optional[int] = ..., bundle: _Optional[str] = ..., queued_from: _Optional[int] = ...) -> None: ...

class Receive(_message.Message):
    __slots__ = ["instance", "lease"]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    instance: str
    lease: float
    def __init__(self, instance: _Optional[str] = ..., lease: _Optional[float] = ...) -> None: ...

class Renew(_message.Message):
    __slots__ = ["attempt", "id", "lease"]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    id: int
    lease: float
    def __init__(self, id: _Optional[int] = ..., attempt: _Optional[int] = ..., lease: _Optional[float] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ["error", "output", "results"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    error: str
    output: str
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., error: _Optional[str] = ..., output: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ["client", "commands", "sequence", "words"]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    client: str
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    sequence: int
    words: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., client: _Optional[str] = ..., sequence: _Optional[int] = ..., words: _Optional[_Iterable[str]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ["counts", "first_id", "gave_up", "page", "task"]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    GAVE_UP_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    counts: Counts
    first_id: int
    gave_up: bool
    page: Page
    task: Task
    def __init__(self, first_id: _Optional[int] = ..., task: _Optional[_Union[Task, _Mapping]] = ..., gave_up: bool = ..., page: _Optional[_Union[Page, _Mapping]] = ..., counts: _Optional[_Union[Counts, _Mapping]] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ["after", "limit"]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    after: int
    limit: int
    def __init__(self, after: _Optional[int] = ..., limit: _Optional[int] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ["attempt", "id", "reason"]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    id: int
    reason: str
    def __init__(self, id: _Optional[int] = ..., attempt: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ["attempt", "bundle", "id"]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    bundle: str
    id: int
    def __init__(self, id: _Optional[int] = ..., bundle: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ["error", "proof"]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    error: str
    proof: str
    def __init__(self, proof: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
