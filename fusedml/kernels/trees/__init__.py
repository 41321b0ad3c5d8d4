"""Growing and applying decision trees on binned features.

`bins` is uint8 [rows, features], and the last of a histogram's bins is for missing values. `pairs` is int32 [rows, 2]:
each row's gradient and hessian in fixed point, under 2**30 in size. A level's nodes are `spans`, int32 [nodes, 2] of
starts and ends in `order`, which lists the rows. Spans ascend, and spare ones are empty and come last.

Every sum is of integers, so no result depends on the order in which programs run, or in which a span lists its rows.
"""
