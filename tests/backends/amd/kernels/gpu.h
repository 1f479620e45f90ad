// What a device library would give: ids, barriers and type names, for OpenCL C and for HIP.
#pragma once

#ifdef __HIP__
#define __global__ extern "C" __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef _Float16 half;
#elif defined(cl_khr_fp16)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#ifdef __AMDGCN__
#define LOCAL_X ((int)__builtin_amdgcn_workitem_id_x())
#define LOCAL_Y ((int)__builtin_amdgcn_workitem_id_y())
#define LOCAL_Z ((int)__builtin_amdgcn_workitem_id_z())
#define GROUP_X ((int)__builtin_amdgcn_workgroup_id_x())
#define GROUP_Y ((int)__builtin_amdgcn_workgroup_id_y())
#define GROUP_Z ((int)__builtin_amdgcn_workgroup_id_z())
#define SIZE_X ((int)__builtin_amdgcn_workgroup_size_x())
#define SIZE_Y ((int)__builtin_amdgcn_workgroup_size_y())
#define SIZE_Z ((int)__builtin_amdgcn_workgroup_size_z())
#define TOTAL_X ((int)__builtin_amdgcn_grid_size_x())
#define BARRIER()                                          \
  do {                                                     \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier();                          \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); \
  } while (0)
#else  // Any other OpenCL, such as PoCL.
#define LOCAL_X ((int)get_local_id(0))
#define LOCAL_Y ((int)get_local_id(1))
#define LOCAL_Z ((int)get_local_id(2))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define GROUP_Z ((int)get_group_id(2))
#define SIZE_X ((int)get_local_size(0))
#define SIZE_Y ((int)get_local_size(1))
#define SIZE_Z ((int)get_local_size(2))
#define TOTAL_X ((int)get_global_size(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif

#define GLOBAL_X (GROUP_X * SIZE_X + LOCAL_X)
#define GLOBAL_Y (GROUP_Y * SIZE_Y + LOCAL_Y)
#define GLOBAL_Z (GROUP_Z * SIZE_Z + LOCAL_Z)

// Many kernels fill a table, with a row for each result and a column for each of ITEMS work-items.
// PUT writes this item's cell, in column `i`, and moves `table` to the next row.
#define ITEMS 512
#define PUT(table, value) (table[i] = (value), table += ITEMS)
