"""The verbs program behind queues.py. `receive` and `stream` stop when their input closes.

DEVICE receive KIND...  prints the QP numbers, then [QP, tag, hex] for each completion. KIND is
                        ud, raw, or raw:PORT, which makes its own rule for that UDP port
DEVICE send HEX...      sends these frames
DEVICE stream HEX       sends numbered copies of a frame, then prints how many
"""

import json
import select
import sys

import pyverbs.enums as e
from pyverbs.cq import CQ, CQEX, CqInitAttrEx, PollCqAttr
from pyverbs.device import Context
from pyverbs.flow import Flow, FlowAttr
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.spec import TcpUdpSpec
from pyverbs.wr import SGE, RecvWR, SendWR

QKEY = 0x1234
DEPTH = 8192
SLOT_BYTES = 256
MAX_STREAMED = DEPTH  # so that a receiver which is not being scheduled loses nothing


def input_closes_within(seconds):
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def ready_qp(pd, cq, kind):
    qp_type = e.IBV_QPT_UD if kind == "ud" else e.IBV_QPT_RAW_PACKET
    cap = QPCap(max_send_wr=1, max_recv_wr=DEPTH)
    attr = QPAttr(port_num=1)
    attr.qkey = QKEY
    return QP(pd, QPInitAttr(qp_type=qp_type, scq=cq, rcq=cq, cap=cap), attr)


def port_flow(qp, port):
    attr = FlowAttr(num_of_specs=1)
    attr.specs.append(TcpUdpSpec(e.IBV_FLOW_SPEC_UDP, dst_port=port))
    return Flow(qp, attr)


def receive(context, pd, *kinds):
    slots = DEPTH * len(kinds)
    cq = CQEX(context, CqInitAttrEx(
        cqe=slots, wc_flags=e.IBV_WC_EX_WITH_BYTE_LEN | e.IBV_WC_EX_WITH_FLOW_TAG))
    mr = MR(pd, slots * SLOT_BYTES, e.IBV_ACCESS_LOCAL_WRITE)
    qps = [ready_qp(pd, cq, kind) for kind in kinds]
    for slot in range(slots):
        sge = SGE(mr.buf + slot * SLOT_BYTES, SLOT_BYTES, mr.lkey)
        qps[slot // DEPTH].post_recv(RecvWR(wr_id=slot, num_sge=1, sg=[sge]))
    flows = [port_flow(qp, int(kind[4:])) for qp, kind in zip(qps, kinds) if ":" in kind]
    print(json.dumps([qp.qp_num for qp in qps]), flush=True)

    while not input_closes_within(0.002):
        while cq.start_poll(PollCqAttr()) == 0:
            assert cq.status == e.IBV_WC_SUCCESS, cq.status
            data = mr.read(cq.read_byte_len(), cq.wr_id * SLOT_BYTES)
            report = [qps[cq.wr_id // DEPTH].qp_num, cq.read_flow_tag(), data.hex()]
            cq.end_poll()
            print(json.dumps(report), flush=True)
    for flow in flows:
        flow.close()


def transmit(context, pd, frames):
    cq = CQ(context, 1)
    mr = MR(pd, SLOT_BYTES, e.IBV_ACCESS_LOCAL_WRITE)
    qp = ready_qp(pd, cq, "raw")
    for frame in frames:
        mr.write(frame, len(frame))
        qp.post_send(SendWR(num_sge=1, sg=[SGE(mr.buf, len(frame), mr.lkey)]))
        while not (completions := cq.poll()[1]):
            pass
        assert completions[0].status == e.IBV_WC_SUCCESS, completions[0].status


def send(context, pd, *frames):
    transmit(context, pd, map(bytes.fromhex, frames))


def stream(context, pd, frame):
    def numbered():
        count = 0
        while count < MAX_STREAMED and not input_closes_within(0.001):
            yield bytes.fromhex(frame)[:-4] + count.to_bytes(4, "big")
            count += 1
        print(count, flush=True)

    transmit(context, pd, numbered())


def main(device, mode, *arguments):
    context = Context(name=device)
    {"receive": receive, "send": send, "stream": stream}[mode](context, PD(context), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
