"""Small pyverbs programs that several tests run."""

# Prints a line once it has urnic0 open, then the name of each event.
WATCH_EVENTS = """
import ctypes
verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_open_device.restype = ctypes.c_void_p
context = ctypes.c_void_p(verbs.ibv_open_device(ctypes.c_void_p(verbs.ibv_get_device_list(0)[0])))
names = {8: "DEVICE_FATAL", 9: "PORT_ACTIVE", 10: "PORT_ERR", 18: "GID_CHANGE"}
event = (ctypes.c_int * 4)()
print("open")
while verbs.ibv_get_async_event(context, event) == 0:
    print(names[event[2]], event[0])
"""
