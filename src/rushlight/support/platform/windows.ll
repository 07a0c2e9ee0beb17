; The POSIX functions that a thread pool needs, on Windows. Each keeps its signature, and does only
; as much as the pool asks of it. `abi.py` replaces LINKAGE and ATTRIBUTES.

declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare i32 @GetCurrentThreadId()
declare i32 @SwitchToThread()
declare ptr @CreateWaitableTimerExW(ptr, ptr, i32, i32)
declare i32 @SetWaitableTimer(ptr, ptr, i32, ptr, ptr, i32)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)

define LINKAGE i32 @windows.clock_gettime(i32 %clock, ptr %time) ATTRIBUTES {
  %nanoseconds_at = getelementptr i64, ptr %time, i64 1
  call i32 @QueryPerformanceCounter(ptr %time)
  call i32 @QueryPerformanceFrequency(ptr %nanoseconds_at)
  %ticks = load i64, ptr %time
  %frequency = load i64, ptr %nanoseconds_at
  %seconds = udiv i64 %ticks, %frequency
  %rest = urem i64 %ticks, %frequency
  %scaled = mul i64 %rest, 1000000000
  %nanoseconds = udiv i64 %scaled, %frequency
  store i64 %seconds, ptr %time
  store i64 %nanoseconds, ptr %nanoseconds_at
  ret i32 0
}

define LINKAGE i64 @windows.pthread_self() ATTRIBUTES {
  %id = call i32 @GetCurrentThreadId()
  %wide = zext i32 %id to i64
  ret i64 %wide
}

define LINKAGE i32 @windows.sched_yield() ATTRIBUTES {
  call i32 @SwitchToThread()
  ret i32 0
}

; Sleep() would round up to the scheduler's 15.6 ms. A timer of high resolution (flag 2) does not.
; If none can be made, the other calls fail at once, and the caller polls again.
define LINKAGE i32 @windows.usleep(i32 %microseconds) ATTRIBUTES {
  %due = alloca i64
  %wide = zext i32 %microseconds to i64
  %relative = mul i64 %wide, -10
  store i64 %relative, ptr %due
  %timer = call ptr @CreateWaitableTimerExW(ptr null, ptr null, i32 2, i32 u0x1F0003)
  call i32 @SetWaitableTimer(ptr %timer, ptr %due, i32 0, ptr null, ptr null, i32 0)
  call i32 @WaitForSingleObject(ptr %timer, i32 20)
  call i32 @CloseHandle(ptr %timer)
  ret i32 0
}

define LINKAGE i32 @windows.pthread_create(ptr %handle_at, i64 %options, ptr %function, ptr %argument) ATTRIBUTES {
  %handle = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  store ptr %handle, ptr %handle_at
  %failed = icmp eq ptr %handle, null
  %status = zext i1 %failed to i32
  ret i32 %status
}

define LINKAGE i32 @windows.pthread_join(i64 %thread, i64 %result_at) ATTRIBUTES {
  %handle = inttoptr i64 %thread to ptr
  call i32 @WaitForSingleObject(ptr %handle, i32 -1)
  call i32 @CloseHandle(ptr %handle)
  ret i32 0
}

; LLVM refers to these two by itself. Microsoft's C runtime has them, and MinGW's does not.
$_fltused = comdat any
@_fltused = weak_odr constant i32 0, comdat

; A stack grows one page at a time, so a large frame's prologue has each touched in turn. It passes
; the frame's size in RAX, as this convention does, and needs every register back.
define LINKAGE x86_regcallcc i64 @__chkstk(i64 %bytes) ATTRIBUTES "no_caller_saved_registers" {
start:
  %top = alloca i8
  br label %next
next:
  %done = phi i64 [0, %start], [%depth, %next]
  %further = add i64 %done, 4096
  %has_more = icmp ult i64 %further, %bytes
  %depth = select i1 %has_more, i64 %further, i64 %bytes
  %offset = sub i64 0, %depth
  %page = getelementptr i8, ptr %top, i64 %offset
  load volatile i8, ptr %page
  br i1 %has_more, label %next, label %end
end:
  ret i64 %bytes
}
