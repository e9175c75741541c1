# What `meson test` leaves out in a cross build, where QEMU emulates each test's process.

# QEMU has no process_vm_readv, seccomp or AIO, has a thread of its own, and forges some of /proc
# while the rest describes QEMU. QEMU 10 also leaves the heap no room. These pass on an arm64
# kernel.
needing_a_kernel = [
  'CallSites.AreRedirectedWhereCodeMayNotBeMadeWritable',
  'CallSites.TheHeapsGrowingAndTrimmingReachTheReplacement',
  'KernelAccess.AnAioRingGivesItWhileItLasts',
  'MemoryChallenge.*',
  'MemoryFile.OtherFilesAreRefused',
  'OwnMemory.*',
  'Pause.*',
]

# These fill a table to its limit, or simulate long transfers. Each takes seconds or minutes there.
too_long = [
  '*/RandomWork.*',
  '*/Window.*',
  'Cm.AFloodOfRequestsIsBoundedAndThenForgotten',
  'Delivery.BothEndsAskAtOnceOverARoughLink',
  'Delivery.MessagesLongerThanTheWindowArriveExactly',
  'Delivery.OddSizesArriveExactlyOverARoughLinkAndAcrossThePsnWrap',
  'ExtentLimits.*',
  'FlowTableProperty.*',
  'Garbage.EntriesScribbledOnInFlightAreEachRetiredOnce',
  'Hold.TheHoldsOfADeviceShareABoundWhichAReleaseReplenishes',
  'Icrc.AgreesWithZlibAtEveryLengthAndAlignment',
  'Incast.*',
  'Limits.AFullTableFindsEveryRuleAndRefusesOneMore',
  'Limits.OneMaskTooManyIsRefused',
  'Probe.AnyOneOrTwoLostFramesAreRepairedLongBeforeTheTimeout',
  'Probe.ManyQueuePairsDoNotFloodAPeerThatIsAway',
  'Rnr.ALongWaitDeliversOnceAndHoldsUpNoOtherQueuePair',
  'Sa.GroupsAndMembershipsAreBounded',
  'SharedWindow.IsNotHeldByQueuePairsWhosePeersAreDead',
  'VerbsFlow.TruncatedBytesAreRefusedAndDamagedOnesDoNoHarm',
]

add_test_setup('quick',
  env: {'GTEST_FILTER': '-' + ':'.join(needing_a_kernel + too_long), 'RC_PARAMS': 'max_success=3'},
  timeout_multiplier: 10,
  is_default: true,
)
add_test_setup('long', env: {'GTEST_FILTER': '-' + ':'.join(needing_a_kernel)}, timeout_multiplier: 0)
