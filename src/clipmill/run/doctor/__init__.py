"""`clipmill doctor`: whether a machine or an allocation is fit for a training job."""
