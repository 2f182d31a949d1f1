"""Short forms of boto3's calls for transform jobs and logs."""


def start(aws, name, model, folder="in", input=(), output=(), source=(), machines=(), **more):
    """The job reads s3://models/FOLDER/, and writes to s3://models/FOLDER-out."""
    source = {"S3DataType": "S3Prefix", "S3Uri": f"s3://models/{folder}/", **dict(source)}
    request = {
        "TransformJobName": name,
        "ModelName": model,
        "TransformInput": {
            "DataSource": {"S3DataSource": source},
            "ContentType": "text/csv",
            "SplitType": "Line",
            **dict(input),
        },
        "TransformOutput": {"S3OutputPath": f"s3://models/{folder}-out", **dict(output)},
        "TransformResources": {"InstanceType": "ml.m5.large", "InstanceCount": 1, **dict(machines)},
        **more,
    }
    aws.client.create_transform_job(**request)
    return request


def describe(aws, name):
    return aws.client.describe_transform_job(TransformJobName=name)


def keys(s3, folder):
    """The names of a folder's files, without the hidden ones."""
    found = s3.list_objects_v2(Bucket="models", Prefix=f"{folder}/").get("Contents", [])
    return [name for each in found if (name := each["Key"].rpartition("/")[2])[0] != "."]


def events(logs, group, prefix=None, **more):
    more |= {"logStreamNamePrefix": prefix} if prefix else {}
    paginator = logs.get_paginator("filter_log_events")
    pages = paginator.paginate(logGroupName=f"/aws/sagemaker/{group}", **more)
    return [each for page in pages for each in page["events"]]
